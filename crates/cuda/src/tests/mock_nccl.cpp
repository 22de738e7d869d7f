// Behaves as a non-blocking NCCL whose other ranks never come to one of its calls.

#include <atomic>
#include <cstdlib>
#include <unistd.h>

enum Call { None, Connecting, Queueing, Finalizing, Destroying };
enum Result { Success = 0, InvalidArgument = 4, InProgress = 7 };
struct Id { char bytes[128]; };
struct Config { size_t size; unsigned magic, version; int blocking; };
struct Comm { Call pending; int polls; };

static std::atomic<int> hanging, aborts, destructions;
static Comm* current;

static int begin(Call call) {
    // Using a communicator while a call is under way is a fault.
    if (current->pending != None) abort();
    *current = {call, 0};
    return InProgress;
}

extern "C" {
void hang_at(int call) { hanging = call; }
int aborted() { return aborts; }
int destroyed() { return destructions; }

int ncclGetUniqueId(Id*) { return Success; }
int ncclGroupStart() { return Success; }
int ncclGroupEnd() { return begin(Queueing); }
int ncclCommFinalize(Comm*) { return begin(Finalizing); }
int ncclCommAbort(Comm*) { return ++aborts, Success; }

int ncclCommInitRankConfig(Comm** comm, int, Id, int, Config* config) {
    if (config->magic != 0xcafebeef || config->blocking != 0) return InvalidArgument;
    *comm = current = new Comm{};
    return begin(Connecting);
}

int ncclCommGetAsyncError(Comm* comm, int* state) {
    if (comm->pending != hanging && ++comm->polls > 1) comm->pending = None;
    *state = comm->pending == None ? Success : InProgress;
    return Success;
}

int ncclCommDestroy(Comm* comm) {
    if (comm->pending != None) abort();
    ++destructions;
    while (hanging == Destroying) pause();
    return Success;
}
}
