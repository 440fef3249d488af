#!/busybox sh
# Process 1 of the guest. xtask fills in the words between @ signs.
set -e
for module in /modules/*.ko; do /busybox insmod "$module"; done
/busybox mkdir /host /disk /devices /new
/busybox mount -t devtmpfs devtmpfs /devices
/busybox mount -t ext4 /devices/vda /disk
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mkdir -p /disk/upper /disk/work /disk/scratch
# A guest of another architecture has its root on a second disk, and the machine's files in /host.
root=/host
if [ -e /devices/vdb ]; then
    root=/debian
    /busybox mkdir $root
    /busybox mount -t ext4 -o ro /devices/vdb $root
fi
/busybox mount -t overlay -o lowerdir=$root,upperdir=/disk/upper,workdir=/disk/work overlay /new
if [ $root != /host ]; then
    /busybox mkdir -p /new/host
    /busybox mount --bind /host /new/host
fi
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sysfs /new/sys
/busybox mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
/busybox mount -t devtmpfs devtmpfs /new/dev
/busybox mkdir -p /new/dev/pts /new/dev/shm /new/scratch
/busybox mount -t devpts devpts /new/dev/pts
/busybox mount --bind /disk/scratch /new/scratch
/busybox ln -s /proc/self/fd /new/dev/fd
/busybox ln -s fd/0 /new/dev/stdin
/busybox ln -s fd/1 /new/dev/stdout
/busybox ln -s fd/2 /new/dev/stderr
/busybox cat > /new/run-tests <<'END'
echo "Linux $(uname -rm)"
env TMPDIR=/scratch @COMMAND@ </dev/null
case $? in
    0) echo '@PASSED@' ;;
    # The machine is started again on the same disk, as after a power cut.
    99) echo '@REBOOTING@'; sync ;;
esac
/bin/busybox poweroff -f
END
if ! @UNDER_SYSTEMD@; then exec /busybox switch_root /new /bin/sh /run-tests; fi
boot='/busybox switch_root /new /lib/systemd/systemd --unit=multi-user.target --show-status=no'
if [ -e /new/etc/systemd/system/run-tests.service ]; then exec $boot; fi
# None of this machine's own services are to start, and systemd is not to take it for a container.
/busybox rm -rf /new/etc/systemd/system /new/etc/fstab /new/.dockerenv /new/lib/systemd/system/multi-user.target.wants
/busybox mkdir -p /new/etc/systemd/system/multi-user.target.wants
# These would empty or cover /tmp, where the checkout may be.
for unit in systemd-tmpfiles-setup.service tmp.mount; do
    /busybox ln -s /dev/null /new/etc/systemd/system/$unit
done
/busybox cat > /new/etc/systemd/system/run-tests.service <<'END'
[Service]
ExecStart=/bin/sh /run-tests
StandardOutput=tty
END
/busybox ln -s ../run-tests.service /new/etc/systemd/system/multi-user.target.wants
exec $boot
