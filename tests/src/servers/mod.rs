//! Real servers on the world's spare address, and packages for real clients to fetch.

mod agents;

use crate::{Lab, Running, TOOLS, address, eventually};
use serde_json::json;

/// The files of a registry, by their paths.
pub type Files = Vec<(String, Vec<u8>)>;

impl Lab {
    /// Serves `/srv/git` as `https://git.test/`, and prints a line for each request.
    pub fn git_server(&self) -> Running {
        self.certify("git.test");
        let server =
            self.world.sh(r#"exec python3 -u -c "$1""#).argument(include_str!("git.py")).start();
        assert_eq!(server.line(), "up");
        server
    }

    /// The providers of models, with a WebSocket at `realtime.test`. It prints each request as JSON.
    pub fn model_server(&self) -> Running {
        let names = [
            "realtime.test",
            "api.openai.com",
            "api.anthropic.com",
            "generativelanguage.googleapis.com",
            "mine.openai.azure.com",
            "bedrock-runtime.eu-west-1.amazonaws.com",
        ];
        let leaf = self.pki.issue_for_all(&names);
        self.write("/srv/pki/models.pem", leaf.cert.pem() + &leaf.signing_key.serialize_pem());
        self.resolver.point(names[0], address::SECOND_SPARE);
        for name in &names[1..] {
            self.resolver.point(name, address::SPARE);
        }
        let server = self.world.sh(r#"exec python3 -c "$1""#).argument(include_str!("models.py"));
        let server = server.env("PYTHONPATH", &format!("{TOOLS}/python")).start();
        assert_eq!(server.line(), "up");
        server
    }

    /// Docker's own registry, as `https://registry.test/`.
    pub fn registry(&self) -> Running {
        let leaf = self.pki.issue("registry.test");
        self.write("/srv/registry/tls.pem", leaf.cert.pem() + &leaf.signing_key.serialize_pem());
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": "/srv/registry"}},
            "http": {"addr": format!("{}:443", address::SPARE), "tls": {"certificate": "/srv/registry/tls.pem", "key": "/srv/registry/tls.pem"}},
        });
        self.write("/srv/registry/config.yml", config.to_string());
        self.resolver.point("registry.test", address::SPARE);
        let registry = self
            .world
            .sh("exec docker-registry serve /srv/registry/config.yml >/dev/null 2>&1")
            .start();
        eventually("the registry answers", || {
            self.sh("curl -sf https://registry.test/v2/").output().status.success()
        });
        registry
    }

    /// Writes `image.tar`, with busybox and curl, to the workspace.
    pub fn write_image(&self) {
        let image = self.pack(
            "mkdir bin etc tmp; cp /bin/busybox /usr/bin/curl bin; for tool in $(bin/busybox --list); do ln -s busybox bin/$tool 2>&- || true; done
             cp --parents -L $(ldd bin/curl | grep -o '/[^ ]*') .; echo root:x:0:0::/:/bin/sh > etc/passwd; tar cf ../packed .",
        );
        self.write("image.tar", image);
    }

    /// The same, and puts the state directory on a file system where a run's daemon can use overlays.
    pub fn prepare_for_docker(&self) {
        self.write_image();
        self.sh("mkdir -p /srv/state /var/lib/egress; mount --bind /srv/state /var/lib/egress")
            .succeeds();
    }

    /// A package with `bytes` of noise in it, for an index at `https://HOST/simple`.
    pub fn wheel(&self, name: &str, bytes: usize) -> Files {
        let (file, info) =
            (format!("{name}-1.0-py3-none-any.whl"), format!("{name}-1.0.dist-info"));
        let archive = self.pack(&format!(
            r"mkdir {name} {info}; echo 'print(__name__)' > {name}/__init__.py; head -c {bytes} /dev/urandom > {name}/noise
            printf 'Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n' > {info}/METADATA; touch {info}/RECORD
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > {info}/WHEEL
            python3 -m zipfile -c ../packed *"
        ));
        let page = format!(r#"<!DOCTYPE html><a href="/files/{file}">{file}</a>"#);
        vec![(format!("/simple/{name}/"), page.into()), (format!("/files/{file}"), archive)]
    }

    /// The same for an npm registry at `https://registry.test/`.
    pub fn npm_package(&self, name: &str, bytes: usize) -> Files {
        let mut manifest = json!({"name": name, "version": "1.0.0"});
        let archive = self.pack(&format!(
            "mkdir package; echo '{manifest}' > package/package.json; head -c {bytes} /dev/urandom > package/noise; tar czf ../packed package"
        ));
        let shasum = &self.sh("sha1sum /tmp/packed").succeeds().stdout[..40];
        manifest["dist"] =
            json!({"tarball": format!("https://registry.test/files/{name}.tgz"), "shasum": shasum});
        let listing = json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}});
        vec![
            (format!("/{name}"), listing.to_string().into()),
            (format!("/files/{name}.tgz"), archive),
        ]
    }

    /// What `script` writes to `../packed`, from an empty directory.
    pub fn pack(&self, script: &str) -> Vec<u8> {
        self.sh(&format!(
            "set -e; rm -rf /tmp/packing /tmp/packed; mkdir /tmp/packing; cd /tmp/packing\n{script}"
        ))
        .succeeds();
        std::fs::read(self.path("/tmp/packed")).unwrap()
    }
}
