from rn50.cli.main import main

main()
