from kvserve.cli.main import main

main()
