# Does for the unpacked packages in $1 what their own scripts would, which cannot run on this
# machine, and makes the disk $2 of them. Runs under fakeroot, in the directory of the packages.
for file in *.deb; do
    dpkg-deb --field "$file"
    printf 'Status: install ok installed\n\n'
    mkdir -p "$1/var/lib/dpkg/info"
    : > "$1/var/lib/dpkg/info/$(dpkg-deb --field "$file" Package).list"
done > status
mv status "$1/var/lib/dpkg/status"
cd "$1"
mkdir -p mnt opt srv usr/local/bin usr/local/lib etc/ssl/certs
ln -s /run var/run
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
sed 's/:.*/:*:20000::::::/' etc/passwd > etc/shadow
cp usr/share/libc-bin/nsswitch.conf etc/
for name in auth account password session session-noninteractive; do
    echo "${name%-*} required pam_unix.so" > "etc/pam.d/common-$name"
done
touch etc/machine-id
awk 1 usr/share/ca-certificates/mozilla/*.crt > etc/ssl/certs/ca-certificates.crt
# Under emulation, each start of Python would spend many seconds on this.
/usr/bin/python3 -m compileall -q -s . -p / ./usr/lib/python3*
ln -s gcc usr/bin/cc
ln -s mawk usr/bin/awk
cp bin/busybox "$2.busybox"
/usr/sbin/mkfs.ext4 -q -F -d . "$2" 2G
