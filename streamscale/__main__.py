from streamscale.cli import main

main()
