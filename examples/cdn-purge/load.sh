#!/usr/bin/env bash
# usage: load.sh [PURGES_A_SECOND [SECONDS]]
# Caches a page for each purge, sends the purges, and fails unless nginx has lost just those pages.
set -euo pipefail
rate=${1:-1000} seconds=${2:-10}
if ! [[ $rate =~ ^[1-9][0-9]{0,3}$ && $seconds =~ ^[1-9][0-9]{0,2}$ ]] || ((rate * seconds > 400000)); then
    echo "usage: load.sh [PURGES_A_SECOND [SECONDS]], for at most 400,000 purges" >&2
    exit 2
fi
pages=$((rate * seconds))
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=/dev/null
source "$here/cache.sh"

now_ms() { date +%s%3N; }

# expect STATUS COUNT PATHS: fetches the paths, of which COUNT must have that cache status.
expect() {
    local count
    count=$(curl -fsS --noproxy '*' --unix-socket cache.sock -i "http://localhost$3" | grep -c "^X-Cache: $1" || true)
    echo "  $3: $count $1"
    [ "$count" -eq "$2" ]
}

# send FIRST LAST: purges those pages. A `deltafan send` for each would mostly measure starting processes.
send() {
    seq "$1" "$2" | awk '{
        if (NR > 1) print "next"
        print "url = " ENVIRON["DELTAFAN_URL"] "/v1/channels/purges/messages"
        print "oauth2-bearer = " ENVIRON["DELTAFAN_TOKEN"]
        print "noproxy = *\nfail\ndata = /page/" $1
    }' | curl --no-progress-meter --fail-early --parallel --parallel-max 32 --config - >/dev/null
}

echo "The cache fills."
expect MISS $pages "/page/[1-$pages]"
expect MISS 1 /page/kept
expect HIT $pages "/page/[1-$pages]"
deltafan send purges /nothing --wait 100 >>cli.log 2>&1

echo "$pages purges go out."
started_ms=$(now_ms)
for ((second = 1; second <= seconds; second++)); do
    send $(((second - 1) * rate + 1)) $((second * rate))
    sent_ms=$(now_ms)
    early_ms=$((started_ms + second * 1000 - sent_ms))
    if ((early_ms > 0 && second < seconds)); then sleep "${early_ms}e-3"; fi
done
deltafan status purges --wait 100 >>cli.log 2>&1
echo "  sent in $((sent_ms - started_ms)) ms; all acked $(($(now_ms) - sent_ms)) ms later"
expect MISS $pages "/page/[1-$pages]"
expect HIT 1 /page/kept
