//! The objects of cuDNN's graph interface, which are all built by setting attributes.

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::CUDNN_TYPE_BACKEND_DESCRIPTOR;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptor_t, cudnnBackendDescriptorType_t as Kind, cudnnStatus_t,
};

use super::libraries::cudnn::*;
use super::status::{Owned, call};
use crate::Result;

pub(super) struct Descriptor {
    object: Owned<cudnnBackendDescriptor_t, cudnnStatus_t>,
    /// cuDNN does not promise to copy the descriptors that one is built from.
    parts: Vec<Arc<Descriptor>>,
}

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the descriptor is new, so this is its only owner.
        let object = unsafe {
            call!(cudnnBackendCreateDescriptor(kind, &mut raw))?;
            Owned::new(raw, cudnnBackendDestroyDescriptor)
        };
        Ok(Self { object, parts: Vec::new() })
    }

    pub fn raw(&self) -> cudnnBackendDescriptor_t {
        self.object.raw
    }

    /// # Safety
    /// `T` is the C type that `ty` stands for.
    pub unsafe fn set<T>(self, name: Name, ty: Type, values: &[T]) -> Result<Self> {
        let (count, first) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: `first` points to `count` values of the type that `ty` stands for, which cuDNN
        // copies.
        unsafe { call!(cudnnBackendSetAttribute(self.raw(), name, ty, count, first)) }?;
        Ok(self)
    }

    pub fn integers(self, name: Name, values: &[usize]) -> Result<Self> {
        let values: Vec<_> = values.iter().map(|&value| value as i64).collect();
        // SAFETY: `CUDNN_TYPE_INT64` stands for an i64.
        unsafe { self.set(name, Type::CUDNN_TYPE_INT64, &values) }
    }

    pub fn part(mut self, name: Name, part: &Arc<Self>) -> Result<Self> {
        self.keep(part);
        // SAFETY: this tag stands for a descriptor's handle, and `self` now keeps that one alive.
        unsafe { self.set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[part.raw()]) }
    }

    pub fn keep(&mut self, other: &Arc<Self>) {
        self.parts.push(other.clone());
    }

    pub fn finish(self) -> Result<Arc<Self>> {
        // SAFETY: `self` owns the descriptor, and keeps alive those that it was built from.
        unsafe { call!(cudnnBackendFinalize(self.raw())) }?;
        Ok(Arc::new(self))
    }

    /// Fills the start of `values`, and returns how many the attribute has.
    ///
    /// # Safety
    /// `T` is the C type that `ty` stands for, and descriptors among `values` are alive.
    pub unsafe fn get<T>(&self, name: Name, ty: Type, values: &mut [T]) -> Result<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        let first = if room == 0 { std::ptr::null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: cuDNN writes at most `room` values of the type that `ty` stands for, and any
        // descriptors that it fills are alive.
        unsafe { call!(cudnnBackendGetAttribute(self.raw(), name, ty, room, &mut count, first)) }?;
        Ok(count as usize)
    }

    /// The descriptors of this `kind` that an attribute holds, up to `most`.
    pub fn get_parts(
        self: &Arc<Self>,
        name: Name,
        kind: Kind,
        most: usize,
    ) -> Result<Vec<Arc<Self>>> {
        let parts = (0..most).map(|_| Self::new(kind)).collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<_> = parts.iter().map(Self::raw).collect();
        // SAFETY: this tag stands for a descriptor's handle, and `parts` owns each of these.
        let count = unsafe { self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw) }?;
        let filled = |mut part: Self| {
            part.keep(self);
            Arc::new(part)
        };
        Ok(parts.into_iter().take(count).map(filled).collect())
    }
}
