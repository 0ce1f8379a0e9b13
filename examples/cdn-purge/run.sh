#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=cache.sh
source "$here/cache.sh"

show_pages() {
    for page in /a /b; do
        curl -fsS --noproxy '*' --unix-socket cache.sock -D headers -o body "http://localhost$page"
        echo "  $page $(cat body) $(sed -n 's/^X-Cache: \([A-Z]*\).*/\1/p' headers)"
    done
}

mkdir origin
echo old | tee origin/a >origin/b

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
