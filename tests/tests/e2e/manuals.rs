//! Completions and man pages, in the programs that read them.

use egress_lab::Lab;

#[test]
fn bash_completes_commands_and_flags_and_none_of_the_internal_ones() {
    let script = r#"source <(egress completions bash)
        complete() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _egress egress "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"; }
        complete egress in; complete egress run --fail"#;
    Lab::new()
        .sh(r#"exec bash -c "$1""#)
        .argument(script)
        .as_bob()
        .prints("install\n--fail-on-denial");
}

#[test]
fn man_shows_a_page_with_examples_for_each_command() {
    let script = "egress man pages/man1; ls pages/man1 | grep -c internal
        for page in egress egress-verify egress-config-check; do man --warnings -l pages/man1/$page.1 | grep -c Examples; done";
    let output = Lab::new().sh(script).as_bob().succeeds();
    assert_eq!((&*output.stdout, &*output.stderr), ("0\n1\n1\n1\n", ""));
}
