\set key permute(random_zipfian(0, 9999, 1.0011), 10000) + 1
\set length random(1, 100)
SELECT * FROM records WHERE key >= :key ORDER BY key LIMIT :length;
