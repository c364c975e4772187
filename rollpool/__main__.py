from rollpool.cli import main

main()
