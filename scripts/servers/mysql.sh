need_debian mariadbd mariadb-server-core mariadb-client-core
if [ "${OPENETL_TEST_MYSQL:-}" = 1 ]; then
    need_emulator
    need_conda mysql-server=8.4
fi
