from anchorfit.cli import main

main()
