from busylog.cli import main

main()
