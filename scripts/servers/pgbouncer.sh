need_debian /usr/sbin/pgbouncer pgbouncer
