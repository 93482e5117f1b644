from stapes.cli.commands import main

main()
