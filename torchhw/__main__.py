from torchhw.cli import main

main()
