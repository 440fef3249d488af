#!/bin/bash
# The installed units, `attach --unit`, the .deb in $1, the cloud-init example and a reboot, under a real
# systemd. It changes the machine that it runs on, so `cargo xtask vm` runs it in a guest, which has no
# network device.
set -eu
test -e /run-tests || { echo 'run this through `cargo xtask vm --systemd`' >&2; exit 2; }
trap 'test $(($? % 99)) = 0 || journalctl --no-pager --lines 40' EXIT

expect() {
    test "$2" = "$3" || { echo "FAILED: $1: expected '$2', got '$3'"; exit 1; }
    echo "ok: $1"
}

# What the runner found when it last started: the proxy's verdict, and whether it has the host's bus.
report() {
    for _ in $(seq 600); do test -s /srv/runner/report && break; sleep 0.1; done
    cat /srv/runner/report && rm /srv/runner/report
}

if [ -e /srv/rebooted ]; then
    expect 'after a reboot the runner starts confined' 'host-not-listed closed hidden' "$(report)"
    seal=$(systemctl show egress-seal --property ActiveEnterTimestampMonotonic --value)
    for target in basic network-pre; do
        reached=$(systemctl show $target.target --property ActiveEnterTimestampMonotonic --value)
        expect "the seal comes before $target.target" 1 $((0 < seal && seal <= reached))
    done
    egress status
    egress teardown ci
    expect 'teardown stops the unit' 0 "$(systemctl show runner --property MainPID --value)"
    expect 'and bars it' barred "$(systemctl start runner 2>/dev/null || echo barred)"
    exit
fi

mkdir -p /srv/runner /etc/egress
chmod 777 /srv/runner
printf 'nameserver 127.0.0.53\n' > /etc/resolv.conf
# Unconfined, the runner reaches this server of the host's.
cat > /etc/systemd/system/hosts.service <<'END'
[Service]
Type=forking
RuntimeDirectory=dbus
ExecStart=busybox httpd -p 127.0.0.1:8000 -h /srv
END
cat > /srv/runner/job <<'END'
verdict=$(curl -s -o /dev/null -w '%header{egress-reason}' http://unlisted.test/)
curl -s -o /dev/null http://127.0.0.1:8000/ && host=open || host=closed
ls /run/dbus >/dev/null 2>&1 && bus=shown || bus=hidden
echo "${verdict:-none} $host $bus" > /srv/runner/new && mv /srv/runner/new /srv/runner/report
exec sleep 3600
END
cat > /etc/systemd/system/runner.service <<'END'
[Unit]
Requires=hosts.service
After=hosts.service
[Service]
User=nobody
ExecStart=/bin/sh /srv/runner/job
[Install]
WantedBy=multi-user.target
END
systemctl start runner
expect 'an unattached unit is open' 'none open shown' "$(report)"

"$EGRESS_BIN" install
egress=$(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' /etc/systemd/system/egress.service)
OPENAI_API_KEY=key $egress setup
echo broken >> /etc/egress/egress.toml
expect 'start shows why the unit failed' 1 "$($egress start 2>&1 | grep -c 'egress.toml:[0-9]*:[0-9]*: ')"
sed -i '$d' /etc/egress/egress.toml
systemctl stop egress && systemctl reset-failed
$egress start
expect 'start goes through systemd' active "$(systemctl is-active egress)"

$egress attach ci-1 --unit runner
expect 'attach restarts the unit confined' 'host-not-listed closed hidden' "$(report)"
expect 'the stored key reached the agent' 1 "$($egress env ci-1 | grep -c OPENAI_API_KEY=sk-egress-)"
$egress status
systemctl restart runner
expect 'a restart stays confined' 'host-not-listed closed hidden' "$(report)"
systemctl stop runner 'egress-ci\x2d1.slice'
systemctl start runner
expect 'so does a start in a new slice' 'host-not-listed closed hidden' "$(report)"

$egress stop
systemctl stop runner 'egress-ci\x2d1.slice'
systemctl start runner
expect 'without the agent it starts sealed' 'none closed hidden' "$(report)"

# As after a reboot at which the agent does not start.
systemctl stop runner 'egress-ci\x2d1.slice' egress-seal
umount /run/egress/bpf && rm -r /run/egress
systemctl start runner
expect 'and so it does after a boot' 'none closed hidden' "$(report)"

# Here the anchor is the root cgroup, which the host's own processes are in too.
$egress start
$egress attach job --cgroup /pool/job
$egress stop
rmdir /sys/fs/cgroup/pool/job /sys/fs/cgroup/pool && mkdir -p /sys/fs/cgroup/pool/job
reach='curl -s -o /dev/null http://127.0.0.1:8000/ && echo open || echo closed'
expect 'a cgroup that is made anew is sealed' closed "$(sh -c "echo 0 > /sys/fs/cgroup/pool/job/cgroup.procs; $reach")"
expect 'and the host is not' open "$(sh -c "$reach")"
$egress detach job

$egress start
$egress detach ci-1
systemctl restart runner
expect 'detach releases it' 'none open shown' "$(report)"

# From here on it is a new node, with the .deb in its image.
systemctl disable --quiet --now runner egress egress-seal
rm -r /etc/systemd/system/egress*.service /etc/egress /var/lib/egress
rm -f /usr/local/bin/egress
# Indexing this machine's man pages would take minutes.
echo no-triggers > /etc/dpkg/dpkg.cfg.d/quick
mkdir -p /opt && cp "$1" /opt/egress.deb
python3 - "$(dirname "$0")/../examples/cloud-init.yaml" > /run/runcmd <<'END'
import pathlib, sys, yaml
config = yaml.safe_load(open(sys.argv[1]))
for file in config["write_files"]:
    path = pathlib.Path(file["path"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(file["content"])
print(*config["runcmd"], sep="\n")
END
sh /run/runcmd
expect 'the cloud-init example confines the runner' 'host-not-listed closed hidden' "$(report)"
expect "it runs the package's unit" 1 "$(systemctl show egress -p FragmentPath | grep -c lib/systemd/system/)"
touch /srv/rebooted
exit 99
