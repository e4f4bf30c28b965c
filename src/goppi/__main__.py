from goppi.cli import main

main()
