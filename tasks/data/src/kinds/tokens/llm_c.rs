//! The shards of llm.c and modded-nanogpt: 256 numbers of four bytes, and then the tokens.

use super::Header;
use crate::Problem;
use crate::files::shard::{Integer, widened};

const HEADER_BYTES: usize = 1024;
/// The first number of a shard of GPT-2's tokens, and of one of Llama 3's.
const GPT_2: u64 = 20_240_520;
const LLAMA_3: u64 = 20_240_801;

/// `None` for a file that is not from llm.c.
pub(super) fn header(file: &[u8]) -> Result<Option<Header>, Problem> {
    let [magic, version, count] = Vec::from_iter(widened::<4>(file).take(3))[..] else {
        return Ok(None);
    };
    let integer = match (magic, version) {
        (GPT_2, 1) => Integer::unsigned(2),
        (LLAMA_3, 7) => Integer::unsigned(4),
        (GPT_2 | LLAMA_3, _) => {
            return Err(format!("is an llm.c shard of version {version}; 1 and 7 can be read"));
        }
        _ => return Ok(None),
    };
    if file.len() < HEADER_BYTES {
        return Err("is an llm.c shard that is cut short within its header".into());
    }
    Ok(Some(Header { start: HEADER_BYTES, count, integer }))
}
