from simflow.cli.main import main

main()
