"""The structs of XLA's C interface (jaxlib's `include/xla/ffi/api/c_api.h`) that the runtime uses.

Class `Name` mirrors the leading fields of `XLA_FFI_Name`. A test holds every offset against the header.
"""

from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p

API_VERSION = (0, 3)
METADATA_EXTENSION = 1
FAILED_PRECONDITION = 9
INSTANTIATE = 0  # the stage at which XLA prepares a call, once for each executable

_HEADER = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Api_Version(Structure):
    _fields_ = (*_HEADER, ("major_version", c_int), ("minor_version", c_int))


class Metadata(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("api_version", Api_Version),
        ("traits", c_int),
        ("state_type_id", c_int64),
    )


class TypeInfo(Structure):
    _fields_ = (*_HEADER, ("deleter", c_void_p))


class Metadata_Extension(Structure):
    # The first three fields are the header's `extension_base`, which starts every extension.
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


class Api(Structure):
    _fields_ = (
        *_HEADER,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("Error_Create", c_void_p),
        ("_unused_1", c_void_p),
        ("Error_Destroy", c_void_p),
        ("_unused_2", c_void_p * 4),
        ("State_Set", c_void_p),
        ("State_Get", c_void_p),
        ("_unused_3", c_void_p * 2),
        ("ThreadPool_Schedule", c_void_p),
        ("ThreadPool_NumThreads", c_void_p),
    )


class Error_Create_Args(Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("errc", c_int))


class Error_Destroy_Args(Structure):
    _fields_ = (*_HEADER, ("error", c_void_p))


class State_Set_Args(Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("stage", c_int), ("type_id", c_void_p), ("state", c_void_p))


class State_Get_Args(State_Set_Args):
    pass


class ThreadPool_Schedule_Args(Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


class ThreadPool_NumThreads_Args(Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("num_threads", c_void_p))


class Buffer(Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("data", c_void_p))


class ByteSpan(Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Array(Structure):
    _fields_ = (("dtype", c_int), ("size", c_size_t), ("data", POINTER(c_int64)))


class Args(Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attrs(Structure):
    _fields_ = (
        *_HEADER,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", POINTER(POINTER(ByteSpan))),
        ("attrs", POINTER(c_void_p)),
    )


class CallFrame(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("extension_start", POINTER(Metadata_Extension)),
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )
