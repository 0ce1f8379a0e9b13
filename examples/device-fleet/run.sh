#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=/dev/null
source "$here/../local-fleet.sh"

start_device() {
    deltafan agent --token-file "$1.token" --edge "$1" \
        --channel pumps --dir "$1/shared" \
        --channel "state.$1" --dir "$1/state" \
        --channel "commands.$1" --dir "$1/commands" --exec "'$here/command.sh' $1" 2>>"$1.log" &
}

publish() { deltafan "$@" >>cli.log 2>&1; }

result_of() { deltafan edges show "$1" --json | grep -o '"result": *"[^"]*"' | cut -d'"' -f4; }

for device in pump-1 pump-2; do
    # Each token opens the shared channel and the device's own two, and no other device's.
    deltafan token create --role edge --edge $device \
        --channel pumps --channel 'state.{edge}' --channel 'commands.{edge}' >$device.token 2>>cli.log
    start_device $device
done
pump_2=$!

echo "Both pumps get the shared firmware setting, and a speed each."
publish put state.pump-1 speed 40 --wait 100
publish put state.pump-2 speed 55 --wait 100
publish put pumps firmware 2.0 --wait 100
publish send commands.pump-1 report --wait 100
echo "  pump-1 answers: $(result_of pump-1)"

echo "pump-2 goes offline. Of two commands, the first expires before it returns."
kill $pump_2 && wait $pump_2
publish send commands.pump-2 flush --ttl 1s
wait_until has_expired commands.pump-2 1 pump-2.token
publish send commands.pump-2 report --ttl 7d
start_device pump-2
has_reported() { result_of pump-2 | grep firmware; }
wait_until has_reported
echo "  pump-2 answers: $(result_of pump-2)"
sed 's/^/  its journal: /' pump-2/journal
