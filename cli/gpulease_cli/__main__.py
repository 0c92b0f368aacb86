from gpulease_cli.main import main

main()
