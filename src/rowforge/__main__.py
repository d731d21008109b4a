from rowforge.cli.main import app

app(prog_name="rowforge")
