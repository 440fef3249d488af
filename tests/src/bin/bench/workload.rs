//! What h2load sends.

pub const DOWNLOAD_BYTES: u64 = 128 << 20;

pub struct Workload {
    pub name: &'static str,
    pub unit: &'static str,
    /// Turns seconds a request into the unit.
    pub scale: f64,
    pub requests: u64,
    /// `None` for a client to each request, since one that reconnects resumes its session.
    pub connections: Option<u64>,
    pub is_http2: bool,
    pub arguments: &'static str,
    pub path: &'static str,
    /// As a share of nginx's figure.
    pub target: Option<f64>,
}

pub const SMALL: Workload = Workload {
    name: "HTTP/1.1 keep-alive, 1 KiB, 64 connections",
    unit: "CPU µs",
    scale: 1e6,
    requests: 64_000,
    connections: Some(64),
    is_http2: false,
    arguments: "",
    path: "/small",
    target: Some(0.85),
};

const POST: Workload = Workload {
    name: "POST of 256 KiB of JSON",
    requests: 2400,
    connections: Some(8),
    arguments: "-d chat.json",
    path: "/upload",
    target: Some(0.5),
    ..SMALL
};

pub const WORKLOADS: [Workload; 8] = [
    SMALL,
    Workload {
        name: "HTTP/2, 1 KiB, 8 × 16 streams",
        connections: Some(8),
        is_http2: true,
        arguments: "-m 16",
        target: Some(0.6),
        ..SMALL
    },
    Workload {
        name: "A new TLS connection for each request",
        requests: 1600,
        connections: None,
        arguments: "-r 8 --rate-period 8ms -H 'connection: close'",
        target: Some(0.45),
        ..SMALL
    },
    Workload {
        name: "Download",
        unit: "CPU s a GiB",
        scale: ((1 << 30) / DOWNLOAD_BYTES) as f64,
        requests: 8,
        connections: Some(1),
        path: "/large",
        target: Some(0.5),
        ..SMALL
    },
    POST,
    Workload {
        name: "POST of 256 KiB of Base64",
        arguments: "-d image.json",
        target: None,
        ..POST
    },
    Workload {
        name: "POST of that JSON in gzip",
        arguments: "-d chat.gz -H 'content-encoding: gzip'",
        requests: 800,
        target: None,
        ..POST
    },
    Workload {
        name: "GET of that JSON in gzip",
        arguments: "-H 'accept-encoding: gzip'",
        path: "/packed",
        requests: 800,
        target: None,
        ..POST
    },
];
