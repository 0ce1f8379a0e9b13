#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
PATH=$PATH:/usr/sbin
# shellcheck source=/dev/null
source "$here/../local-fleet.sh"

start_agent() {
    deltafan agent --token-file edge.token --edge cache-1 \
        --channel purges --dir purges --exec "'$here/purge.sh' cache" 2>>agent.log &
    agent=$!
}

show_pages() {
    for page in /a /b; do
        curl -fsS --noproxy '*' --unix-socket cache.sock -D headers -o body "http://localhost$page"
        echo "  $page $(cat body) $(sed -n 's/^X-Cache: \([A-Z]*\).*/\1/p' headers)"
    done
}

mkdir origin
echo old | tee origin/a >origin/b
nginx -p "$PWD" -c "$here/nginx.conf" -e stderr 2>nginx.log &
wait_until test -e nginx.pid
deltafan token create --role edge --channel purges >edge.token 2>>cli.log
start_agent

echo "The cache fills."
show_pages

echo "The origin changes, and the cache does not notice."
echo new | tee origin/a >origin/b
show_pages

echo "/a is purged."
deltafan send purges /a --wait 100 >>cli.log 2>&1
show_pages

echo "A purge of /b expires while the agent is away, so it flushes everything."
kill "$agent" && wait "$agent"
deltafan send purges /b --ttl 1s >>cli.log 2>&1
wait_until has_expired purges 2 edge.token
start_agent
wait_until grep DELTAFAN_MISSED=1 agent.log
show_pages
