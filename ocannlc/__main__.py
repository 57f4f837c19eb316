from ocannlc.cli.main import main

main()
