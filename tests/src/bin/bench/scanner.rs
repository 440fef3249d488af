//! The scanner's speed, which a program of its own measures, since this one is not optimised.

use crate::Options;
use std::process::Command;

pub fn report(options: &Options) {
    let program = options.scanner.as_ref().expect("run this through `cargo xtask bench`");
    let output = Command::new(program).args(options.quick.then_some("--quick")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let mut rows = printed.lines().map(|line| line.trim_matches(['|', ' ']));
    let mut table = options.table("scanner", &Vec::from_iter(rows.next().unwrap().split(" | ")));
    for row in rows.skip(1) {
        table.row(row);
    }
}
