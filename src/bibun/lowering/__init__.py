"""From a tape to loop nests over planned memory. Nothing here depends on the kind of device."""
