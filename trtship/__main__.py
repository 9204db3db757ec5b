from trtship.cli import main

main()
