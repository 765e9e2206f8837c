if [ "${OPENETL_TEST_POSTGRES18:-}" = 1 ]; then
    need_emulator
    need_conda postgresql=18
fi
