"""The ways in which a file may need a GPU. The command has words for each, and no NumPy yet."""

SETTING, MODULE, CODE, NESTED, NATIVE = "setting", "module", "code", "nested file", "native data"
