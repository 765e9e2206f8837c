from openetl_dagster.cli.main import main

main()
