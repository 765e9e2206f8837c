need_emulator
need_conda mongodb=8.0
