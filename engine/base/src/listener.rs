//! Notes and progress, which the library hands to its caller and never prints.

use std::fmt::{self, Display};
use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

/// One for the process, since a device or a cache that has something to say belongs to no run.
static LISTENER: RwLock<Option<Arc<dyn Listener>>> = RwLock::new(None);

/// Hears what the library has to say. Any closure that takes a [`Message`] is one.
pub trait Listener: Send + Sync {
    /// Takes a message, on whichever thread has it.
    fn hear(&self, message: &Message);

    /// Is told that an `activity` on so many `bytes` begins, such as tokenizing or a download. The function
    /// that it returns is given the bytes done so far, and is dropped at the end.
    fn follow(&self, _activity: &str, _bytes: u64) -> Box<dyn Fn(u64) + Send + Sync> {
        Box::new(|_| {})
    }
}

impl<F: Fn(&Message) + Send + Sync> Listener for F {
    fn hear(&self, message: &Message) {
        self(message);
    }
}

/// Gives all later messages of this process to `listener`. Without one, they are dropped.
///
/// ```
/// manynode::listen(|message: &manynode::Message| eprintln!("{message}"));
/// ```
pub fn listen(listener: impl Listener + 'static) {
    *LISTENER.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(listener));
}

fn listener() -> Option<Arc<dyn Listener>> {
    LISTENER.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// One line for the user. It is displayed with `note:` or `warning:` in front, if it is one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// How much it matters.
    pub level: Level,
    /// It may quote a user's file, control characters included.
    pub text: String,
}

/// How much a [`Message`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// How far the work has come.
    Status,
    /// Something that was assumed or left out.
    Note,
    /// A reason to doubt the result.
    Warning,
}

impl Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let prefix = match self.level {
            Level::Status => "",
            Level::Note => "note: ",
            Level::Warning => "warning: ",
        };
        write!(formatter, "{prefix}{}", self.text)
    }
}

/// Says how far the work has come.
pub fn status(text: impl Display) {
    tell(Level::Status, text);
}

/// Says what was assumed or left out.
pub fn note(text: impl Display) {
    tell(Level::Note, text);
}

/// Gives a reason to doubt the result.
pub fn warn(text: impl Display) {
    tell(Level::Warning, text);
}

fn tell(level: Level, text: impl Display) {
    if let Some(listener) = listener() {
        listener.hear(&Message { level, text: text.to_string() });
    }
}

/// Counts the bytes of an activity for the listener.
#[derive(Clone)]
pub struct Progress {
    done: Arc<AtomicU64>,
    follower: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

impl Progress {
    /// The start of an `activity` on so many `bytes`.
    pub fn new(activity: &str, bytes: u64) -> Self {
        let follower = listener().map(|listener| listener.follow(activity, bytes).into());
        Self { done: Arc::default(), follower }
    }

    /// Counts more bytes as done.
    pub fn advance(&self, bytes: u64) {
        let done = self.done.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if let Some(follower) = &self.follower {
            follower(done);
        }
    }

    /// A reader that counts what is read from it.
    pub fn counting<R: Read>(&self, reader: R) -> impl Read + use<R> {
        Counting { reader, progress: self.clone() }
    }
}

struct Counting<R> {
    reader: R,
    progress: Progress,
}

impl<R: Read> Read for Counting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&bytes| self.progress.advance(bytes as u64))
    }
}
