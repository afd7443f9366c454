from tensord._cli.commands import main

main()
