// The artifact's own file, from which each model reads its weights.
#pragma once

namespace qtool {

// Throws a Failure unless the file on disk has the checksum of the one that was loaded.
void check_own_file();

}  // namespace qtool
