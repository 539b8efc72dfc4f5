from neurodl.cli import main

main()
