# Runs on the lab's node. Squid intercepts only what a NAT rule has redirected to it.
set -e
mkdir squid
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=squid -keyout squid/ca.pem -out squid/ca.crt
cat squid/ca.crt >> squid/ca.pem
/usr/lib/squid/security_file_certgen -c -s squid/certificates -M 16MB
chown -R proxy squid
# Squid leaves its shared memory behind when it is killed.
mount -t tmpfs tmpfs /dev/shm
nft -f - <<'END'
table ip bench {
    chain output {
        type nat hook output priority -100;
        meta skuid bob tcp dport 443 redirect to :3129
    }
}
END
