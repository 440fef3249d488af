//! The endpoints that a worker may call. Plugins, swarm and checkpoints are not among them.

use super::{schema, shape::Shape};
use http::Method;

pub struct Route {
    /// The method and the path. A word in braces stands for one or more segments.
    pub pattern: &'static str,
    /// Its query's parameters, with a space between them.
    pub parameters: &'static str,
    pub body: Body,
    pub role: Role,
}

pub enum Body {
    None,
    Json(&'static Shape),
    /// It streams through unread.
    Archive,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Plain,
    /// On a shared daemon, it is kept to what has the sandbox's label.
    Filtered,
    /// On a shared daemon, what it makes gets that label.
    Labelled,
    CreateContainer,
    RemoveContainer,
    Build,
    /// The daemon may turn the connection into a stream.
    Hijack,
    /// Likewise, and what then passes cannot be checked.
    BuildKit,
    /// It tells of all who use the daemon.
    OwnDaemonOnly,
}

const fn plain(pattern: &'static str, parameters: &'static str) -> Route {
    Route { pattern, parameters, body: Body::None, role: Role::Plain }
}

impl Route {
    const fn json(self, shape: &'static Shape) -> Self {
        Self { body: Body::Json(shape), ..self }
    }

    const fn archive(self) -> Self {
        Self { body: Body::Archive, ..self }
    }

    const fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The word in braces, if it has one, and what stands for it in `path`.
    pub fn find<'p>(
        method: &Method,
        path: &'p str,
    ) -> Option<(&'static Self, Option<(&'static str, &'p str)>)> {
        ROUTES.iter().find_map(|route| {
            let pattern = route.pattern.strip_prefix(method.as_str())?.strip_prefix(' ')?;
            let Some((start, rest)) = pattern.split_once('{') else {
                return (pattern == path).then_some((route, None));
            };
            let (kind, end) = rest.split_once('}')?;
            let name = path.strip_prefix(start)?.strip_suffix(end)?;
            Some((route, Some((kind, name))))
        })
    }
}

static ROUTES: &[Route] = &[
    plain("GET /_ping", ""),
    plain("HEAD /_ping", ""),
    plain("GET /version", ""),
    plain("GET /info", ""),
    plain("GET /events", "filters since until").role(Role::Filtered),
    plain("GET /system/df", "type verbose").role(Role::OwnDaemonOnly),
    plain("POST /auth", "").json(&schema::LOGIN),
    // Containers.
    plain("GET /containers/json", "all before filters limit since size trunc_cmd").role(Role::Filtered),
    plain("POST /containers/create", "name platform").json(&schema::CONTAINER).role(Role::CreateContainer),
    plain("POST /containers/prune", "filters").role(Role::Filtered),
    plain("GET /containers/{container}/archive", "path"),
    plain("HEAD /containers/{container}/archive", "path"),
    plain("PUT /containers/{container}/archive", "copyUIDGID noOverwriteDirNonDir path").archive(),
    plain("POST /containers/{container}/attach", "detachKeys hijack logs stderr stdin stdout stream").role(Role::Hijack),
    plain("GET /containers/{container}/changes", ""),
    plain("POST /containers/{container}/exec", "").json(&schema::EXEC),
    plain("GET /containers/{container}/export", ""),
    plain("GET /containers/{container}/json", "size"),
    plain("POST /containers/{container}/kill", "signal"),
    plain("GET /containers/{container}/logs", "details follow since stderr stdout tail timestamps until"),
    plain("POST /containers/{container}/pause", ""),
    plain("POST /containers/{container}/rename", "name"),
    plain("POST /containers/{container}/resize", "h w"),
    plain("POST /containers/{container}/restart", "signal t"),
    plain("POST /containers/{container}/start", "detachKeys"),
    plain("GET /containers/{container}/stats", "one-shot stream"),
    plain("POST /containers/{container}/stop", "signal t"),
    plain("GET /containers/{container}/top", "ps_args"),
    plain("POST /containers/{container}/unpause", ""),
    plain("POST /containers/{container}/update", "").json(&schema::UPDATE),
    plain("POST /containers/{container}/wait", "condition"),
    plain("DELETE /containers/{container}", "force link v").role(Role::RemoveContainer),
    // Only whoever made an exec, or may inspect its container, knows its ID.
    plain("GET /exec/{exec}/json", ""),
    plain("POST /exec/{exec}/resize", "h w"),
    plain("POST /exec/{exec}/start", "").json(&schema::EXEC_START).role(Role::Hijack),
    // Images.
    plain(
        "POST /build",
        "buildargs buildid cachefrom cpuperiod cpuquota cpusetcpus cpusetmems cpushares dockerfile extrahosts \
         forcerm labels memory memswap networkmode nocache outputs platform pull q remote rm session shmsize \
         squash t target ulimits version",
    )
    .archive()
    .role(Role::Build),
    plain("POST /build/cancel", "id"),
    plain("POST /build/prune", "all filters keep-storage max-used-space min-free-space reserved-space"),
    plain("POST /grpc", "").role(Role::BuildKit),
    plain("POST /session", "").role(Role::BuildKit),
    plain("POST /commit", "author changes comment container pause repo tag").json(&schema::COMMIT),
    plain("GET /distribution/{image}/json", ""),
    plain("POST /images/create", "changes fromImage fromSrc message platform repo tag").archive(),
    plain("GET /images/get", "names platform"),
    plain("GET /images/json", "all digests filter filters identity manifests only_ids shared-size"),
    plain("POST /images/load", "platform quiet").archive(),
    plain("POST /images/prune", "filters"),
    plain("GET /images/search", "filters limit term"),
    plain("GET /images/{image}/attestations", "platform statement type"),
    plain("GET /images/{image}/get", "platform"),
    plain("GET /images/{image}/history", "platform"),
    plain("GET /images/{image}/json", "manifests platform"),
    plain("POST /images/{image}/push", "platform tag"),
    plain("POST /images/{image}/tag", "force repo tag"),
    plain("DELETE /images/{image}", "force noprune platforms"),
    // Networks and volumes.
    plain("GET /networks", "filters"),
    plain("GET /networks/", "filters"),
    plain("POST /networks/create", "").json(&schema::NETWORK).role(Role::Labelled),
    plain("POST /networks/prune", "filters").role(Role::Filtered),
    plain("GET /networks/{any network}", "scope verbose"),
    plain("POST /networks/{network}/connect", "").json(&schema::CONNECT),
    plain("POST /networks/{any network}/disconnect", "").json(&schema::CONNECT),
    plain("DELETE /networks/{own network}", ""),
    plain("GET /volumes", "filters").role(Role::Filtered),
    plain("POST /volumes/create", "").json(&schema::VOLUME).role(Role::Labelled),
    plain("POST /volumes/prune", "filters").role(Role::Filtered),
    plain("GET /volumes/{volume}", ""),
    plain("DELETE /volumes/{volume}", "force"),
    // `docker inspect` tries each kind of object in turn. The answer is always that there is none.
    plain("GET /plugins/{plugin}/json", ""),
];
