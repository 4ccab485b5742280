//! The format of safetensors, for files too large to be copied on their way in or out.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use bytes::Bytes;
use memmap2::MmapMut;
use rayon::prelude::*;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

/// The most bytes in a header, as the format has it.
pub(crate) const LARGEST_HEADER: u64 = 100_000_000;
/// Neighbouring tensors share a block of about this many bytes, which the system can give in huge pages.
const BLOCK: usize = 32 << 20;
/// A smaller tensor is copied out, so that it does not keep its block alive.
const LEAST_SHARED: usize = 64 << 10;

/// A tensor without its values.
pub(crate) struct Form {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
}

/// All that comes before the values of these tensors. If wider types come first, each is aligned.
pub(crate) fn start_of_file(
    metadata: Option<HashMap<String, String>>,
    tensors: impl Iterator<Item = Form>,
) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let place = |Form { name, dtype, shape }| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let header = Metadata::new(metadata, tensors.map(place).collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > LARGEST_HEADER {
        return Err(io::Error::other("its header would be too large"));
    }
    Ok([&(header.len() as u64).to_le_bytes(), header.as_slice()].concat())
}

/// The JSON at the start of a file.
pub(crate) fn read_header(mut file: &File) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<u64>()];
    file.rewind()?;
    file.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    if len > LARGEST_HEADER.min(file.metadata()?.len()) {
        return Err(io::Error::other("its header is too large"));
    }
    let mut header = vec![0; len as usize];
    file.read_exact(&mut header).map(|()| header)
}

/// A file that has as many bytes as its header says.
pub(crate) struct Contents<'a> {
    path: &'a Path,
    /// In the order of their values.
    tensors: Vec<(String, TensorInfo)>,
    first_value: u64,
}

impl<'a> Contents<'a> {
    pub(crate) fn of(path: &'a Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let header = read_header(&file)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        let first_value = (size_of::<u64>() + header.len()) as u64;
        let [has, needs] =
            [file.metadata()?.len(), first_value.saturating_add(metadata.data_len() as u64)];
        if has != needs {
            return Err(io::Error::other(format!(
                "it has {has} bytes, and its header speaks of {needs}"
            )));
        }
        let mut tensors =
            Vec::from_iter(metadata.tensors().into_iter().map(|(name, info)| (name, info.clone())));
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        Ok(Self { path, tensors, first_value })
    }

    /// Reads on all threads.
    pub(crate) fn read(&self) -> io::Result<BTreeMap<&str, (&TensorInfo, Bytes)>> {
        let block_of = |(_, info): &(String, TensorInfo)| info.data_offsets.0 / BLOCK;
        let blocks = self.tensors.par_chunk_by(|one, next| block_of(one) == block_of(next));
        let blocks: io::Result<Vec<_>> = blocks.map(|tensors| self.read_block(tensors)).collect();
        let tensors = self.tensors.iter().zip(blocks?.into_iter().flatten());
        Ok(tensors.map(|((name, info), bytes)| (name.as_str(), (info, bytes))).collect())
    }

    /// Each tensor starts on a cache line, wherever it lies in the file.
    fn read_block(&self, tensors: &[(String, TensorInfo)]) -> io::Result<Vec<Bytes>> {
        let mut end = 0usize;
        let place = |(_, TensorInfo { data_offsets: (first, last), .. }): &(String, TensorInfo)| {
            let start = end.next_multiple_of(64);
            end = start + (last - first);
            start..end
        };
        let places = Vec::from_iter(tensors.iter().map(place));
        let mut block = MmapMut::map_anon(end.max(1))?;
        // It is only advice, which a system may have turned off.
        #[cfg(target_os = "linux")]
        let _ = block.advise(memmap2::Advice::HugePage);
        let mut file = File::open(self.path)?;
        file.seek(SeekFrom::Start(self.first_value + tensors[0].1.data_offsets.0 as u64))?;
        places.iter().try_for_each(|place| file.read_exact(&mut block[place.clone()]))?;
        let block = Bytes::from_owner(block);
        Ok(places.into_iter().map(|place| block.slice(place)).collect())
    }
}

/// The bytes of a tensor that was read, as Burn takes them. Clones of a large one share its memory.
pub(crate) fn for_burn(bytes: Bytes) -> burn::tensor::Bytes {
    if bytes.len() < LEAST_SHARED {
        return burn::tensor::Bytes::from_bytes_vec(bytes.to_vec());
    }
    burn::tensor::Bytes::from_shared(bytes, burn::tensor::AllocationProperty::Other)
}
