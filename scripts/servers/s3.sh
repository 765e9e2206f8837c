need_emulator
need_conda seaweedfs=4.18
