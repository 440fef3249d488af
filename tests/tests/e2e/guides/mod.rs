//! The commands of the README and the guides, read from their pages and run as a reader would.

mod nodes;
mod page;
mod picture;
mod runs;

use egress_lab::{Lab, address};
use page::Page;

/// A lab in which the manual's hosts exist, and sudo searches where Debian's does.
fn lab() -> Lab {
    let lab = Lab::new();
    for host in [
        "example.com",
        "api.example.com",
        "ci.example.com",
        "docs.example.com",
        "mirror.example.com",
        "github.com",
        "api.anthropic.com",
        "api.openai.com",
    ] {
        lab.resolver.point(host, address::ORIGIN);
    }
    lab.sh("sed -i 's|secure_path=|&/usr/local/bin:|' /etc/sudoers").succeeds();
    lab
}

/// Makes `path` a shell script that stands in for a program.
fn stand_in(lab: &Lab, path: &str, script: &str) {
    lab.write(path, format!("#!/bin/sh\n{script}\n"));
    lab.sh(&format!("chmod +x {path}")).succeeds();
}

/// Returns the key of each request that the origin has got since the last call.
fn keys(lab: &Lab) -> Vec<String> {
    let seen = lab.origin.take();
    seen.iter().filter_map(|one| one.header("authorization")).map(String::from).collect()
}

/// This needs a cluster, so `cargo xtask k8s` runs the example, with commands of its own.
#[test]
fn the_kubernetes_guide_shows_the_objects_of_its_example() {
    let (guide, example) =
        (page::read("docs/kubernetes.md"), page::read("examples/kubernetes-ci.yaml"));
    let steps = guide.split("\n## ").find(|part| part.starts_with("Confining CI")).unwrap();
    let blocks = steps.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    assert_eq!(blocks.inspect(|block| assert!(example.contains(block), "{block}")).count(), 2);
}
