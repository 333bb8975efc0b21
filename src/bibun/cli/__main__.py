from bibun.cli import main

main()
