//! The nginx that stands behind each proxy, and the bodies that pass.

use crate::{ON_OTHER_CORE, workload::DOWNLOAD_BYTES};
use egress_lab::{Lab, Running, address, eventually};

pub const KEY: &str = "sk-Vd7Qx2Lm9Vb4Tz8Kd3Wn6Hs5Jc1Rp0Ga8Ye4Uf2Ni6Bo3Xw9";

/// A chat that quotes source code, as an agent sends it, and one long word, as an image in Base64 is.
const BODIES: &str = r#"set -e; chmod 755 .; head -c $1 /dev/urandom > www/large
python3 -c '
import glob, json
lines = [line for file in sorted(glob.glob("/usr/lib/python3*/*.py")) for line in open(file)]
chat = [{"role": "user", "content": "".join(lines[at:at + 40])} for at in range(0, 20000, 40)]
print(json.dumps({"messages": chat})[:256 << 10], end="")' > chat.json
head -c 200000 /dev/urandom | base64 -w0 | head -c 262144 > image.json
gzip < chat.json | tee chat.gz > www/packed"#;

pub fn start(lab: &Lab) -> Running {
    let leaf = lab.pki.issue("api.test");
    lab.write("api.crt", leaf.cert.pem());
    lab.write("api.key", leaf.signing_key.serialize_pem());
    lab.write("www/small", [b'x'; 1024]);
    lab.sh(BODIES).argument(&DOWNLOAD_BYTES.to_string()).succeeds();
    lab.resolver.point("api.test", address::SPARE);
    write_config(lab, "origin.conf", include_str!("nginx-origin.conf"));
    let origin =
        lab.world.sh(&format!("exec {ON_OTHER_CORE} nginx -e stderr -p . -c origin.conf")).start();
    eventually("the origin refuses a request without the key", || {
        lab.sh("curl -s -o /dev/null -w '%{http_code}' https://api.test/small").output().stdout
            == "401"
    });
    origin
}

pub fn write_config(lab: &Lab, name: &str, template: &str) {
    lab.write(
        name,
        template.replace("@KEY@", KEY).replace("@ORIGIN@", &address::SPARE.to_string()),
    );
}
