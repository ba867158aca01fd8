//! A minimal HTTP server for the daemon's one page, `/metrics`.
//!
//! It runs inside the daemon, as root, and anyone who can reach the port may connect. So it has a fixed number of
//! threads, bounds the size of a request, and gives each client only a few seconds.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const CLIENTS: usize = 4;
const MAX_REQUEST: usize = 8192;
const PATIENCE: Duration = Duration::from_secs(5);

fn time_until(deadline: Instant) -> io::Result<Option<Duration>> {
    let left = deadline.checked_duration_since(Instant::now());
    left.map(Some).ok_or(io::ErrorKind::TimedOut.into())
}

/// The status line's end, and whether a body follows the headers.
fn read_request(client: &mut TcpStream, deadline: Instant) -> io::Result<(&'static str, bool)> {
    let (mut buffer, mut size) = ([0; MAX_REQUEST], 0);
    loop {
        client.set_read_timeout(time_until(deadline)?)?;
        let more = client.read(&mut buffer[size..])?;
        size += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..size]) {
            Ok(httparse::Status::Partial) if more > 0 && size < MAX_REQUEST => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next());
                let status = match (request.method, path) {
                    (Some("GET" | "HEAD"), Some("/metrics")) => "200 OK",
                    (Some("GET" | "HEAD"), _) => "404 Not Found",
                    _ => "501 Not Implemented",
                };
                return Ok((status, request.method != Some("HEAD")));
            }
            _ => return Ok(("400 Bad Request", true)),
        }
    }
}

fn respond(mut client: TcpStream, page: &impl Fn() -> String) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let (status, has_body) = read_request(&mut client, deadline)?;
    let body = match status {
        "200 OK" => page(),
        _ => "only GET /metrics is served\n".to_owned(),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if has_body { &body } else { "" }
    );
    let mut rest = response.as_bytes();
    while !rest.is_empty() {
        client.set_write_timeout(time_until(deadline)?)?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}

pub fn serve(
    listener: &TcpListener,
    page: impl Fn() -> String + Clone + Send + 'static,
) -> io::Result<()> {
    for _ in 0..CLIENTS {
        let (listener, page) = (listener.try_clone()?, page.clone());
        thread::Builder::new().spawn(move || {
            for client in listener.incoming() {
                match client {
                    // A client's trouble is its own.
                    Ok(client) => drop(respond(client, &page)),
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
    }
    Ok(())
}

#[test]
fn answers_beside_a_client_that_says_nothing() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    const DEADLINE: Duration = Duration::from_secs(300);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    // A server with one thread could wait the silent client out. So the first page, which has no deadline, never comes.
    let (begun, pages) = std::sync::mpsc::channel();
    let is_first = std::sync::Arc::new(AtomicBool::new(true));
    let page = move || {
        if is_first.swap(false, SeqCst) {
            begun.send(()).unwrap();
            loop {
                thread::park();
            }
        }
        "page".to_owned()
    };
    serve(&listener, page).unwrap();
    let mut stuck = connect();
    stuck.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    pages.recv_timeout(DEADLINE).unwrap();
    let _silent = connect();

    for (request, status, has_page) in [
        ("GET /metrics?x HTTP/1.1\r\nHost: h\r\n\r\n", "200", true),
        ("HEAD /metrics HTTP/1.1\r\n\r\n", "200", false),
        ("GET / HTTP/1.0\r\n\r\n", "404", false),
        ("PUT /metrics HTTP/1.1\r\n\r\n", "501", false),
        ("\0\r\n\r\n", "400", false),
        (
            &format!("GET /{}", "a".repeat(MAX_REQUEST - 5)),
            "400",
            false,
        ),
    ] {
        let (mut client, mut response) = (connect(), String::new());
        client.set_read_timeout(Some(DEADLINE)).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        client.read_to_string(&mut response).unwrap();
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status}")),
            "{response}"
        );
        assert_eq!(response.ends_with("\r\n\r\npage"), has_page);
        assert_eq!(response.contains("Content-Length: 4\r\n"), status == "200");
    }
}
