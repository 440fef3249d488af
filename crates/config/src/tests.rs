use crate::*;
use egress_policy::Rule;

fn document(text: &str) -> Document {
    Document::new("/etc/egress/egress.toml".into(), text.into())
}

fn parse(text: &str) -> Result<Config> {
    Config::parse(&document(text), &Environment::default())
}

fn texts(rules: &[Rule]) -> Vec<String> {
    rules.iter().map(Rule::to_string).collect()
}

#[test]
fn a_sandboxs_own_mode_replaces_the_configs() {
    use egress_policy::Mode;
    let config = parse("mode = 'learn'").unwrap();
    let mode = |enforce, ask| {
        let flags = PolicyFlags { enforce, ask, ..Default::default() };
        config.rules_for(&flags).ok().map(|rules| rules.mode)
    };
    assert_eq!(
        [mode(false, false), mode(true, false), mode(false, true), mode(true, true)],
        [Some(Mode::Learn), Some(Mode::Enforce), Some(Mode::Ask), None]
    );
}

#[test]
fn a_policy_file_replaces_what_is_allowed_and_adds_to_what_is_denied() {
    let node = "[http]\nread = ['a.example']\nwrite = ['w.example']\ndeny = ['x.example']\n\
                    [presets]\nmine = ['m.example']";
    let flags = PolicyFlags {
        file: Some(document("[http]\nread = ['@mine']\ndeny = ['y.example']")),
        read: vec!["flag.example".parse().unwrap()],
        ..Default::default()
    };
    let rules = parse(node).unwrap().rules_for(&flags).unwrap();
    assert_eq!(texts(&rules.read), ["m.example", "flag.example"]);
    assert!(rules.write.is_empty());
    assert_eq!(texts(&rules.deny), ["y.example", "x.example"]);
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let config = parse("\u{feff}[http]\r\nread = [\"A.Example.\"]\r\n").unwrap();
    assert_eq!(texts(&config.rules.read), ["a.example"]);
}

#[test]
fn an_error_names_the_place_and_the_cause() {
    for (text, place, cause) in [
        ("[http]\nraed = []", "2:1", "unknown key `raed`; did you mean `read`?"),
        ("[http]\nallow = []", "2:1", "unknown key `allow`, expected one of `read`"),
        ("[HTTP]", "1:2", "did you mean `http`?"),
        ("[metrics]\nlistens = ''", "2:1", "did you mean `listen`?"),
        ("mode = 'lern'", "1:8", "unknown value `lern`; did you mean `learn`?"),
        ("[http]\nmode = 'learn'", "2:1", "above the first [table]"),
        ("[http]\ntcp = []", "2:1", "under [network]"),
        ("read = []", "1:1", "under [http]"),
        ("[http]\nread = ['@githb']", "2:9", "did you mean @github?"),
        ("[teardown]\nhook = ['halt']", "2:8", "`single_use = true`"),
        (
            "[credentials.GH_TOKEN]\n[publish]\nsource = { env = 'GH_TOKEN' }",
            "3:10",
            "a key of its own",
        ),
        ("[audit]\nkeep = 0", "2:8", "from 1 to 100"),
        ("[credentials.OPENAI_APIKEY]", "1:14", "did you mean OPENAI_API_KEY?"),
        ("[http]\nread = ['a.example',\n  'https://b.example']", "3:3", "leave out `https://`"),
        ("[http]\nread = ['é', '@nope']", "2:9", "xn--"),
        ("[http]\nread = ['@nope']", "2:9", "use @containers, @github, @huggingface"),
        ("[http]\nread = ['POST a.example']", "2:9", "under `write`"),
        ("[http]\nread = 'a.example'", "2:8", "expected a list"),
        ("[http]\nread = [“a.example”]", "2:9", "straight quotes"),
        ("```toml\n[http]\n```", "1:8", "remove the ``` lines"),
        ("[presets]\ngithub = []", "2:1", "built in"),
        ("[network]\ndeny_cidrs = ['10.0.0.0/33']", "2:15", "not an address range"),
        ("[dns]\nresolvers = ['dns.example']", "2:14", "an address"),
        ("[http]\npassthrough = ['a.example/v1']", "2:16", "no method or path"),
        ("[network]\ntcp = ['db.example']", "2:8", "needs a port"),
        ("[proxy]\nlisten = '0.0.0.0:9090'", "2:10", "every network"),
        ("[upstream]\nproxy = 'http://me:secret@a.example'", "2:9", "`proxy_login`"),
        ("[dns]\nresolvers = []", "2:13", "name a resolver"),
        ("[credentials.K]\nhosts = ['*']", "2:10", "anywhere"),
        ("[credentials.K]\nhosts = ['a.example:80']", "2:10", "only over HTTPS"),
        ("[credentials.K]\nheaders = ['host']", "2:12", "cannot carry a key"),
        ("[credentials.K]\nsource = {}", "2:10", "give just one"),
        ("[credentials.K]\nsource = { command = 'op read' }", "2:22", "a list"),
        ("[credentials.K]\nsource = { command = [] }", "2:10", "a program and its arguments"),
        ("[credentials.K]\nsource.service.url = 'http://a.example'", "2:22", "https://"),
        ("[credentials.K]\nsource = { oauth2 = { client_id = 'a' } }", "2:10", "`token_url`"),
        ("[credentials.K]\nadd_headers.x-key = 'key'", "2:21", "`{key}`"),
        ("[credentials.GH_TOKEN]\n[credentials.GITHUB_TOKEN]", "2:14", "names of one credential"),
        ("[credentials.AZURE_OPENAI_API_KEY]", "1:14", "$AZURE_OPENAI_ENDPOINT is not set"),
        ("[credentials.AWS_ACCESS_KEY_ID]", "1:14", "no hosts"),
    ] {
        let error = parse(text).err().unwrap().to_string();
        let expected = format!("/etc/egress/egress.toml:{place}: ");
        assert!(error.starts_with(&expected) && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_tunnel_cannot_be_combined_with_what_needs_it_read() {
    for (text, problem) in [
        (
            "http.passthrough = ['*.openai.com']\n[credentials.OPENAI_API_KEY]",
            Some("credential OPENAI_API_KEY"),
        ),
        ("network.tcp = ['github.com:443']\n[credentials.GH_TOKEN]", Some("credential GH_TOKEN")),
        (
            "network.tcp = ['a.example:8443']\ncredentials.K.hosts = ['a.example:8443']",
            Some("credential K"),
        ),
        ("http.passthrough = ['a.example']\ncredentials.K.hosts = ['a.example:8443']", None),
        ("http = { passthrough = ['a.example'], deny = ['*/admin/**'] }", Some("deny rule")),
        ("network.tcp = ['github.com:22']\nhttp.deny = ['DELETE *']\n[credentials.GH_TOKEN]", None),
        (
            "http = { passthrough = ['*.a.example'], deny = ['b.a.example', 'a.example/admin'] }",
            None,
        ),
    ] {
        let error = parse(text).err().map(|error| format!("{error:#}"));
        assert!(
            error.as_ref().map(|error| problem.is_some_and(|part| error.contains(part)))
                == problem.map(|_| true),
            "{text}: {error:?}"
        );
    }
}

#[test]
fn a_key_pasted_into_the_config_stays_out_of_the_error() {
    for text in [
        "[credentials]\nK = 'sk-canary'",
        "[credentials.K]\nsource = 'sk-canary'",
        "[credentials.K]\nsource = { env = 'sk-canary' }",
        "[credentials.K]\nsource = { value = 'sk-canary' }",
        "[credentials.K]\nsource = sk-canary",
        "[credentials.K]\nadd_headers.authorization = 'Bearer sk-canary'",
        "[credentials.K]\nsource.oauth2.client_secret = 'sk-canary'",
        "[credentials.K]\nsource.bitwarden.access_token = 'sk-canary'",
        "[credentials.K]\nsource.github_app.private_key = 'sk-canary'",
        "[credentials.K]\nsource.service.url = 'https://user:canary@a.example'",
    ] {
        let error = parse(text).err().unwrap().to_string();
        assert!(!error.contains("canary"), "{error}");
    }
}

#[test]
fn a_base_url_narrows_a_keys_hosts_unless_it_spells_out_the_default() {
    for (text, variable, url, hosts) in [
        (
            "GH_TOKEN = {}",
            "GITHUB_API_URL",
            "https://api.github.com",
            "api.github.com github.com raw.githubusercontent.com uploads.github.com",
        ),
        ("GH_TOKEN = {}", "GITHUB_API_URL", "https://git.example/api/v3", "git.example/api/**"),
        ("XAI_API_KEY = {}", "XAI_API_BASE", " https://GW.example:443/v1/ ", "gw.example"),
        (
            "AWS_ACCESS_KEY_ID.hosts = ['*.store.example:9000/logs/**', 'other.example']",
            "AWS_ENDPOINT_URL",
            "https://eu.store.example:9000",
            "eu.store.example:9000/logs/**",
        ),
        (
            "AZURE_OPENAI_API_KEY = {}",
            "AZURE_OPENAI_ENDPOINT",
            "https://a.example:8443/",
            "a.example:8443",
        ),
    ] {
        let environment = Environment(vec![(variable.into(), url.into())]);
        let config =
            Config::parse(&document(&format!("credentials.{text}")), &environment).unwrap();
        let credential = &config.credentials[0].value;
        assert_eq!(texts(&credential.hosts).join(" "), hosts);
        assert_eq!(credential.endpoints[0].0.as_str(), variable);
    }
}
