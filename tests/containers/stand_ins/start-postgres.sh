set -eu
if [[ ! -e $PGDATA/PG_VERSION ]]; then
    initdb --encoding UTF8 --auth scram-sha-256 --username "$POSTGRES_USER" --pwfile <(echo "$POSTGRES_PASSWORD")
    echo "CREATE DATABASE $POSTGRES_DB" | postgres --single postgres
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
fi
exec "$@"
