#!/bin/sh
# Usage: scripts/programs.sh FOLDER PACKAGE[:PROGRAM]...
#
# Installs the conda-forge packages whose programs are missing, and links the programs into FOLDER/bin,
# which the caller puts on PATH. What it cannot install it names, and exits 0: those tests then skip.
set -eu
[ $# -ge 1 ] || { echo "Usage: $0 FOLDER PACKAGE[:PROGRAM]..." >&2; exit 2; }
mkdir -p -- "$1/bin"
folder=$(CDPATH='' cd -- "$1" && pwd)
shift

for wanted in "$@"; do
    package=${wanted%%:*}
    name=${package%%[=<>]*}
    case $wanted in
        *:*) programs=${wanted#*:} ;;
        bubblewrap*) programs=bwrap ;;
        postgresql*) programs="initdb pg_ctl postgres psql" ;;
        temporalio-cli*) programs=temporal ;;
        *) programs=$name ;;
    esac
    missing=
    for program in $programs; do
        command -v "$program" >/dev/null || [ -x "$folder/bin/$program" ] || missing=$program
    done
    [ -n "$missing" ] || continue

    # Each package has a prefix of its own, so that its libraries' programs (python, openssl) stay off PATH.
    prefix=$folder/$name
    if ! command -v micromamba >/dev/null; then
        problem="micromamba is not here to install it"
    elif ! micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package"; then
        problem="micromamba could not install it"
    elif [ ! -x "$prefix/bin/$missing" ]; then
        problem="the package has no such program"
    else
        for program in $programs; do
            ln -sf "$prefix/bin/$program" "$folder/bin/$program"
        done
        continue
    fi
    echo "WARNING: $missing ($package) IS MISSING, and $problem. The tests that need it WILL BE SKIPPED." >&2
done
