"""What is known of each kind of op. No module outside this package matches the names of ops."""
