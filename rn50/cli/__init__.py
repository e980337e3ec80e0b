"""The command line, in the order in which it runs. None of it imports JAX.

`main` parses the flags that `commands` declares, and forks a supervised worker. There `worker`
loads the config and refuses bad input, and only then imports the command from `rn50.commands`.
"""
