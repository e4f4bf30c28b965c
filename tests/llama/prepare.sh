#!/usr/bin/env bash
# Usage: prepare.sh FOLDER. Puts llama.cpp in FOLDER/env and SmolLM2-1.7B-Instruct in FOLDER/model.gguf.
# Needs micromamba, and about 10 GB while it works. Finished steps are not repeated.
set -euo pipefail
mkdir -p "$1"
cd "$1"

if [ ! -x env/bin/llama-server ]; then
  command -v micromamba > /dev/null || { echo "Install micromamba first: llama.cpp comes from conda-forge." >&2; exit 1; }
  micromamba create --quiet -y -p "$PWD/env" -c conda-forge 'llama.cpp=9222=cpu*' 'ollama=0.24.0=cpu*'
fi
[ -f model.gguf ] && exit

python3 -m venv work/hub
work/hub/bin/pip install --quiet huggingface_hub
HF_HUB_DISABLE_TELEMETRY=1 work/hub/bin/hf download HuggingFaceTB/SmolLM2-1.7B-Instruct --local-dir work/weights \
  model.safetensors config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json

# Ollama is only the converter from safetensors to GGUF: llama.cpp's own needs PyTorch.
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export HOME="$PWD/work" OLLAMA_MODELS="$PWD/work/models" OLLAMA_HOST="127.0.0.1:$port" OLLAMA_NO_CLOUD=1
env/bin/ollama serve > work/ollama.log 2>&1 &
converter=$!
trap 'kill "$converter"' EXIT
until env/bin/ollama list > /dev/null 2>&1; do
  kill -0 "$converter"
  sleep 0.2
done
echo "FROM ./weights" > work/Modelfile
env/bin/ollama create smollm2 -f work/Modelfile 2> work/create.log || { tail -n 3 work/create.log >&2; exit 1; }
converted=$(env/bin/ollama show smollm2 --modelfile | sed -n 's/^FROM //p')

env/bin/llama-quantize "$converted" work/model.gguf Q8_0 > work/quantize.log 2>&1
mv work/model.gguf model.gguf
rm -r work
