from slurmkit.cli import main

main(prog_name="slurmkit")
