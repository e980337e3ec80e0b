from rn50.commands.main import main

main()
